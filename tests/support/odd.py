"""JSON as a faulty server might send it."""


def with_one_odd_field(value, odd):
    """Copies of a dict or list, each with one field, at any depth, left out or replaced."""
    is_dict = isinstance(value, dict)
    for key, field in value.items() if is_dict else enumerate(value) if isinstance(value, list) else ():
        without = value.copy()
        del without[key]
        yield without
        for other in (*odd, *with_one_odd_field(field, odd)):
            yield {**value, key: other} if is_dict else [*value[:key], other, *value[key + 1 :]]
