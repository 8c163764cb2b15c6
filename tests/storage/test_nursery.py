import pytest
import trio

from clawtrio.nursery import open_plain_nursery


async def fail(error):
    raise error


async def beside(task, body):
    async with open_plain_nursery() as nursery:
        nursery.start_soon(task)
        await body()


async def test_tasks_end_with_the_body():
    async with open_plain_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
    assert not nursery.child_tasks


async def test_an_error_of_the_body_keeps_its_type_cause_and_context():
    async def body():
        try:
            raise OSError("first")
        except OSError as error:
            raise KeyError("second") from error

    with pytest.raises(KeyError) as caught:
        await beside(trio.sleep_forever, body)
    assert isinstance(caught.value.__cause__, OSError)
    assert caught.value.__context__ is caught.value.__cause__


async def test_an_error_of_a_task_is_plain():
    with pytest.raises(KeyError):
        await beside(lambda: fail(KeyError()), trio.sleep_forever)


async def test_two_errors_stay_a_group():
    with pytest.raises(ExceptionGroup) as caught:
        await beside(lambda: fail(KeyError()), lambda: fail(ValueError()))
    assert {type(error) for error in caught.value.exceptions} == {KeyError, ValueError}


async def test_cancellation_from_outside_passes_through(autojump_clock):
    with trio.move_on_after(1) as scope:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            await trio.sleep_forever()
    assert scope.cancelled_caught
