"""The plan, clipping, noise, accounting, the ledger and the secure sum."""
