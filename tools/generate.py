"""The same as `gpt3dist generate`."""

from _launch import launch

if __name__ == "__main__":
    launch("generate")
