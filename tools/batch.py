"""The same as `gpt3dist batch`."""

from _launch import launch

if __name__ == "__main__":
    launch("batch")
