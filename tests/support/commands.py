"""Reads what the command line writes."""

import json


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
