import pytest


def slow(*values):
    """One case of a parametrised test, which runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.slow)


def one_in(step, cases):
    """Of the cases of one parameter, the first and every `step`th after it run by default."""
    return [slow(case) if number % step else case for number, case in enumerate(cases)]
