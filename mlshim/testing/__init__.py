"""A loopback stand-in for Cloud Storage, Cloud Logging and Vertex AI's training API."""

__all__ = ["LocalCloud"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mlshim.testing._cloud import LocalCloud


def __getattr__(name: str) -> object:
    # Loaded on first use: pytest imports this package at every start, wherever mlshim is installed.
    if name == "LocalCloud":
        from mlshim.testing._cloud import LocalCloud

        return LocalCloud
    raise AttributeError(f"module 'mlshim.testing' has no attribute {name!r}")
