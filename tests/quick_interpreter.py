"""Saves a third of the time of Triton's interpreter by dropping work that changes no result."""

import dataclasses


def speed_up():
    from triton.runtime import interpreter

    # Overflow checks are computed for every integer operation, but asserted only in debug mode.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches triton.language again. Once for each launch and each
    # calling module is enough.
    patched = set()
    patch_and_call = interpreter.InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    restore = interpreter._LangPatchScope.restore
    interpreter._LangPatchScope.restore = lambda scope: (patched.clear(), restore(scope))
    interpreter.InterpretedFunction.__call__ = call
