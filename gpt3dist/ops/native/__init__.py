"""The native CPU back end: csrc's kernels, recorded once and replayed with one call a step."""
