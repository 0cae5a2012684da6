"""`capc ask` against real services."""

from unittest.mock import patch

from party.desk import Desk, until

from capc.errors import Refused
from capc.roles.querier import Querier

ASK = "ask cases.csv --config q --epsilon 6 --out"


def test_a_round_is_paid_for_once_even_where_a_second_would_not_fit(tmp_path):
    desk = Desk(tmp_path)
    (tmp_path / "cases.csv").write_text("x,y\n1,1\n-1,-0.5\n0.5,2\n")
    with desk.running("g"), desk.running("h"):
        first, second = desk.ok(f"{ASK} first.csv"), desk.ok(f"{ASK} second.csv")
        status, _ = desk.run(f"{ASK} third.csv --again")

        desk.ok("consortium policy --epsilon 10")
        desk.hand_out()
        until(lambda: desk.run("doctor --config q")[0] == 0)
        assert not desk.ok(f"{ASK} same.csv")["charged"]
        with patch.object(Querier, "_tally", side_effect=Refused("cut off after the charge")):
            assert "cut off" in desk.run(f"{ASK} last.csv --again")[1]["error"]
        paid = desk.ok("status --config g")["spent"]["h"]
        last = desk.ok(f"{ASK} last.csv --again")
    assert (last["charged"], last["resumed"], last["spent"]) == (False, True, paid) and 8 < paid <= 10
    assert (first["charged"], second["charged"], status) == (True, False, 3)
    assert first["spent"] == second["spent"] <= 6 and first["voters"] == second["voters"] == ["h"]
    assert (tmp_path / "first.csv").read_bytes() == (tmp_path / "second.csv").read_bytes()
    assert not list(tmp_path.glob("third*"))
    # A whole output needs no service.
    assert not desk.ok(f"{ASK} first.csv")["charged"]
