import pytest


def test_passes() -> None:
    print("passes ran")


def test_fails() -> None:
    pytest.fail("wrong", pytrace=False)


@pytest.mark.skip(reason="not today")
def test_skips() -> None:
    pass
