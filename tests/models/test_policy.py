import numpy as np
import pytest

from helpers.serving import H100, MI355X, gemm, labels, tile_model
from kernelrank.core.errors import InputError
from kernelrank.models.policy import load_policy
from kernelrank.ops.parse import parse_problem

LARGE = ["t128", "t64", "t32", "t16", "split"]


@pytest.fixture
def policy(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "policy.toml").write_text(text, encoding)
        return load_policy(tmp_path / "policy.toml")

    return write


def test_a_ban_holds_for_one_device_and_range_and_nothing_else_moves(policy):
    model, ban = (
        tile_model(),
        policy('[[ban]]\ninstance = "t64"\ndevice = "gfx950"\nwhen = "512 <= m <= 2048"'),
    )
    assert model.sort(gemm(1024), policy=ban) == [e for e in model.sort(gemm(1024)) if e.instance != "t64"]
    assert model.sort(gemm(4096), policy=ban) == model.sort(gemm(4096))
    assert labels(model.sort(gemm(1024), policy=ban, device=H100)) == LARGE


def test_a_ban_for_one_partition_mode_spares_a_card_that_states_none(policy):
    ban = policy('[[ban]]\ninstance = "t64"\ndevice = { partition = "CPX/NPS2" }')
    assert "t64" in labels(tile_model(devices=(H100,)).sort(gemm(), policy=ban))
    assert "t64" not in labels(tile_model().sort(gemm(), policy=ban, device={"partition": "CPX/NPS2"}))


def test_a_pin_goes_first_only_where_it_can_launch(policy):
    model, pin = tile_model(), policy('[[pin]]\ninstance = ["t16", "t32"]', "utf-16")
    ranking = model.sort(gemm(), limit=3, policy=pin)
    assert (labels(ranking), ranking.pinned, ranking.shortlist) == (["t16", "t32", "t128"], ["t16", "t32"], 1)
    assert labels(model.sort(gemm(1023), policy=pin)) == ["split"]


def test_a_ban_beats_a_pin_and_an_empty_list_gives_its_reason(policy):
    both = policy('[[pin]]\ninstance = "t16"\n[[ban]]\ninstance = "*"\nreason = "hangs the card"')
    ranking = tile_model().sort(gemm(), policy=both)
    assert ranking == [] and "banned (hangs the card)" in ranking.reason


def test_evaluation_sees_the_order_that_is_served(policy):
    model = tile_model()
    rules = policy(
        '[[ban]]\ninstance = "t128"\nwhen = "m > 512"\n[[pin]]\ninstance = ["t32", "split"]\nwhen = "m < 600"'
    )
    problems = [parse_problem(gemm(m)) for m in (128, 512, 1024)]
    instances, rows = np.divmod(np.arange(15), 3)
    raw = rules.adjust(
        model.raw_scores(problems, rows, instances), model.catalog, problems, rows, instances, MI355X
    )
    for number, problem in enumerate(problems):
        own = raw[rows == number]
        order = [model.catalog.labels[i] for i in np.argsort(-own) if own[i] > -np.inf]
        assert order == labels(model.sort(problem, policy=rules))


def test_a_typo_is_not_silent(policy, caplog):
    typos = policy('[[ban]]\ninstance = "t65"\n[[ban]]\ninstance = "t64"\nwhen = "rows > 1"')
    assert labels(tile_model().sort(gemm(), policy=typos)) == LARGE
    assert "ban 1 of policy.toml names no instance" in caplog.text
    assert "ban 2 of policy.toml has no effect: a gemm problem has no rows" in caplog.text


def test_a_misspelt_op_warns_and_another_op_does_not(policy, caplog):
    bans = policy('[[ban]]\ninstance = "t64"\nop = "GEMM"\n[[ban]]\ninstance = "t64"\nop = "conv_fwd"')
    assert labels(tile_model().sort(gemm(), policy=bans)) == LARGE
    assert caplog.messages == ["ban 1 of policy.toml is for op 'GEMM': did you mean gemm?"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: f"```toml\n{text}```\n",
    ],
)
def test_a_file_is_read_as_people_save_and_paste_it(policy, saved):
    ban = policy(saved('[[ban]]\ninstance = "t128"\nwhen = "m > 512"\n'))
    assert labels(tile_model().sort(gemm(1024), policy=ban)) == LARGE[1:]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[ban]\n", "not valid TOML"),
        ('[ban]\ninstance = "a"', "start each entry with"),
        ('[[bans]]\ninstance = "a"', "'bans'"),
        ('[[ban]]\nlabel = "a"', "no key 'label'"),
        ("[[pin]]\ninstance = 3", "pin 1 of policy.toml: instance must be"),
        ('[[ban]]\ninstance = "a"\nwhen = "m >"', "in the expression"),
        ('[[ban]]\ninstance = "a"\nwhen = ""', "when is empty"),
        ('[[ban]]\ninstance = "a"\nwhen = "kernel.tile > 3"', "reads only the problem"),
        ('[[ban]]\ninstance = "a"\ndevice = 3', "device must be"),
        ("version = 2", "upgrade kernelrank"),
    ],
)
def test_a_bad_file_names_the_cause(policy, text, cause):
    with pytest.raises(InputError, match=cause):
        policy(text)
