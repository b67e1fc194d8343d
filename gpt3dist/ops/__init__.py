"""The operator interface and its back ends: torch (the reference), native and triton."""
