import math

import pytest

from privrec import InputError, Settings
from privrec.privacy.budgets import client_budgets

NAMES, USERS = ["north", "south", "east", "west"], [10, 30, 40, 20]
NUMBERS = ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4, 4, 4, 4]),
        ({"epsilon": 0.5}, [0.5] * 4),
        ({"budgets": 2}, [2] * 4),
        ({"budgets": "1, 2,3,4"}, [1, 2, 3, 4]),
        ({"budgets": [1, 8]}, [1, 8, 1, 8]),
        ({"total_epsilon": 10}, [2.5] * 4),
        ({"total_epsilon": 10, "budget_split": "users"}, [1, 3, 4, 2]),
        ({"noise_multiplier": 3}, [math.inf] * 4),
        ({"noise_multiplier": 3, "epsilon": 2}, [2] * 4),
    ],
)
def test_each_way_to_state_budgets(settings, expected):
    assert client_budgets(Settings(**settings), NUMBERS, USERS) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"0.5\n2\n3\n4",
        b"epsilon\n0,5\n2,0\n3,0\n4,0",
        b"epsilon\r\n0.5\r\n2\r\n\r\n3\r\n4\r\n",
        b'# agreed in May\nclient,epsilon\nwest,4\n"north",0.5\nsouth, 2\neast,3\n,\n',
        b"\xef\xbb\xbfnorth;0,5\nsouth;2\neast;3\nwest;4\n",
        "north\t0.5\nsouth\t2\neast\t3\nwest\t4\n".encode("utf-16"),
        b"north 0.5\nsouth  2\neast 3\nwest 4\n",
    ],
)
def test_a_file_of_budgets(tmp_path, content):
    (tmp_path / "budgets").write_bytes(content)
    settings = Settings(budgets=str(tmp_path / "budgets"))
    names = NAMES if b"w" in content else NUMBERS
    assert client_budgets(settings, names, USERS) == [0.5, 2, 3, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("north,1\nsouth,1\neast,1\n", "needs a line for client 'west'"),
        ("north,1\nsouth,1\neast,1\nwest,1\nup,1", "names 'up'"),
        ("north,1\nnorth,2\n", "names a client twice"),
        ("1\n2\nnan\n4\n", "line 3: 'nan' is not a budget"),
        ("1\n-2\n", "line 2"),
        ("1\n1\n1\n", "3 values for 4 clients"),
        ("1\n2\n3\n4\n", "does not say whose each budget is"),
        ("0,5\n1,5\n", "line 1: '0,5' could be a client and its ε"),
        ("0.5x\n4\n8\n", "line 1: '0.5x' is not a budget"),
        ("north,1\n2\n", "every line must be"),
        ("", "every line must be"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "budgets").write_text(content)
    with pytest.raises(InputError, match=message):
        client_budgets(Settings(budgets=str(tmp_path / "budgets")), NAMES, USERS)
