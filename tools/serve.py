"""The same as `gpt3dist serve`."""

from _launch import launch

if __name__ == "__main__":
    launch("serve")
