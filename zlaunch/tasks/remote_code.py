"""Explains why a model's files don't load, or why its own code fails on the installed transformers."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.spec.schema import ModelSpec

# What code raises when a name or an argument that it relies on is gone. Any other error may come from trying it
# with no weights, no GPU and no ranks.
OUT_OF_DATE = (AttributeError, ImportError, TypeError)


def out_of_date(model: ModelSpec, error: Exception, fix: str = "", key: str = "model.path") -> UsageError:
    fix = fix or (
        "Remove model.trust_remote_code if transformers has this architecture, or mend the code in a copy of the "
        "model's folder. Or train with the transformers that it was written for, and save with `zlaunch export`."
    )
    cause, *_ = f"{type(error).__name__}: {error}".splitlines()
    return UsageError(
        f"the code of {model.path} fails with transformers {transformers.__version__} ({cause}). {fix}", key
    )


@contextmanager
def trial(model: ModelSpec, fix: str = "", key: str = "model.path") -> Iterator[None]:
    try:
        yield
    except OUT_OF_DATE as error:
        raise out_of_date(model, error, fix, key) from error
    except ZlaunchError:
        raise
    except Exception:
        pass


@contextmanager
def explained(model: ModelSpec, what: str, key: str = "model.path") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, *OUT_OF_DATE) as error:
        # transformers itself names the packages that the code needs.
        if model.trust_remote_code and isinstance(error, (KeyError, *OUT_OF_DATE)) and "pip install" not in str(error):
            raise out_of_date(model, error) from error
        if "trust_remote_code" in str(error) and not model.trust_remote_code:
            raise UsageError(
                f"{model.path} comes with Python code of its own. Read it, then set model.trust_remote_code: true.", key
            ) from error
        raise UsageError(f"the {what} of {model.path} can't be loaded: {first_line(error)}", key) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
