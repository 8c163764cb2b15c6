import trio
from trio.testing import wait_all_tasks_blocked

from clawtrio.queue.lanes import Lanes, LaneState
from clawtrio.queue.line import Line


async def test_a_lane_admits_its_width_in_arrival_order(autojump_clock):
    lanes, starts = Lanes({"main": 2}), []

    async def work(number):
        async with lanes.slot("main"):
            starts.append((number, trio.current_time()))
            await trio.sleep(10 + number)

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(work, number)
            await wait_all_tasks_blocked()
        assert lanes.states() == [LaneState("main", 2, 2, 2)]
    assert starts == [(0, 0), (1, 0), (2, 10), (3, 11)]


async def test_an_unconfigured_lane_has_one_place_and_is_forgotten(autojump_clock):
    lanes = Lanes({})
    async with lanes.slot("mine"):
        with trio.move_on_after(1) as waiting:
            async with lanes.slot("mine"):
                pass
        assert waiting.cancelled_caught
    assert lanes.states() == []


async def test_a_lent_place_comes_back_after_the_last_wait(autojump_clock):
    lanes = Lanes({"main": 1})
    slot = lanes.slot("main")

    async def wait(seconds):
        async with slot.lent():
            await trio.sleep(seconds)

    async with slot:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait, 1)
            nursery.start_soon(wait, 3)
            await trio.sleep(2)
            assert lanes.has_room("main")
        assert not lanes.has_room("main")
    assert lanes.has_room("main")


async def test_a_wait_that_outlives_its_run_keeps_no_place():
    lanes = Lanes({"main": 1})
    slot = lanes.slot("main")
    await slot.__aenter__()
    async with slot.lent():
        slot.close()
    assert lanes.has_room("main")


async def test_a_line_keeps_the_order_of_joining_when_someone_leaves_it(autojump_clock):
    line, served = Line(), []

    async def stand(number, place):
        with trio.move_on_after(0.5 if number == 3 else 100):
            async with place:
                await trio.sleep(1)
                served.append(number)

    async with trio.open_nursery() as nursery:
        for number, place in reversed([(number, line.join()) for number in range(6)]):
            nursery.start_soon(stand, number, place)
    assert served == [0, 1, 2, 4, 5]
