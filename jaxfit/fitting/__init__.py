"""`fit` and its relatives. `docs/architecture.md` follows one fit through this package."""
