import json


def write_rows(path, rows):
    path.write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def mixed_rows(count):
    """Sampled without a seed, greedy, beams, scored, and bad in two ways."""
    kinds = [None, {"temperature": 0}, {"beam_width": 3, "n": 2}, {"score": True}, {"n": 2}]
    rows = [{"id": f"r{i}", "prompt": f"row {i}", "options": kinds[i % 5]} for i in range(count)]
    rows[7], rows[11] = "not JSON", {"prompt": "x" * 9000}
    return rows
