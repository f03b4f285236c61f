import inspect


def signature(function):
    """The parameters as the manual prints them: no `self`, no types, and only plain defaults."""
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


def _shown(default):
    is_plain = type(default) in (int, float, bool, str, bytes, type(None))
    return default if is_plain or default is inspect.Parameter.empty else ...
