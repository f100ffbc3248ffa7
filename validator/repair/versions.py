"""A fault may exist in one TensorRT only, and a plan loads in no other."""

from validator.engines.facts import Toolchain
from validator.lint.releases import TENSORRT_VERSIONS


def version_warning(served: str | None, ours: Toolchain) -> str | None:
    """The number of the build is left out, since TensorRT's Python package does not always give it."""
    if served is None or served.split(".")[:3] == ours.version.split(".")[:3]:
        return None
    releases = [release for release, version in TENSORRT_VERSIONS.items() if served.startswith(f"{version}.")]
    fix = f"the extra `triton-{releases[0].replace('.', '-')}`" if releases else "that version"
    return (
        f"the served plan was built with version {served}, and this is {ours.product} {ours.version}. "
        f"The fault may not show here, and your Triton may refuse a plan from here; install {fix}"
    )
