"""The same as `gpt3dist inspect`."""

from _launch import launch

if __name__ == "__main__":
    launch("inspect")
