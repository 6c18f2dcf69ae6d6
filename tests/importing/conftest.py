from tests.tables.conftest import save

__all__ = ["save"]
