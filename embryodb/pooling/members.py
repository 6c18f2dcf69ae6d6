from embryodb.store.members import read_members

__all__ = ["read_members"]
