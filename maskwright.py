"""Maskwright: pretrain language models from raw text. docs/commands.md lists the public interface."""

__version__ = "0.1.0"
__all__ = ["__version__"]
