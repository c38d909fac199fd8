import os
from functools import cache
from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its language anew at every inner call: most of its time.

    A launch patches it as well, so once more for each function is enough.
    """
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
            from triton.runtime import interpreter

            @cache
            def prepared(function):
                interpreter._patch_lang(function.fn)
                return function.rewrite()

            def call(function, *arguments, **options):
                return prepared(function)(*arguments, **options)

            patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        yield
