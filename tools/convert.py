"""The same as `gpt3dist convert`."""

from _launch import launch

if __name__ == "__main__":
    launch("convert")
