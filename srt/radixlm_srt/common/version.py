"""The version of the installed package."""

from importlib.metadata import PackageNotFoundError, version


def package_version() -> str:
    try:
        return version("radixlm")
    except PackageNotFoundError:  # Run from a checkout.
        return "unknown"
