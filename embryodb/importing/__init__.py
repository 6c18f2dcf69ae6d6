"""The `import` command: files of any known format become specimens, all in one commit."""

from embryodb.importing.command import import_

__all__ = ["import_"]
