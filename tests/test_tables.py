import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import archferry
from archferry.core.settings import dump_yaml, parse_yaml
from archferry.tasks.table_columns import lower_is_better

CLEAN = "width,op,valid_acc\n16,none,71.5\n16,conv,72.25\n32,none,70\n64,conv,9.125\n"
EXPECTED = {(16, "none"): 71.5, (16, "conv"): 72.25, (32, "none"): 70.0, (64, "conv"): 9.125}
CELL = "|nor_conv_3x3~0|+|none~0|none~1|+|none~0|{}~1|none~2|"


@pytest.fixture
def load(tmp_path):
    def load(text, pick="", **options):
        path = tmp_path / "results.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return archferry.load_task(f"{path}{pick}", **options)

    return load


def contents(task):
    choices = (task.space.choices(design) for design in task.designs)
    return {(c["width"], c["op"]): reward for c, reward in zip(choices, task.rewards, strict=True)}


@pytest.mark.parametrize(
    ("name", "best"), [("cifar10", 91.607), ("cifar100", 73.493), ("imagenet16", 46.733)]
)
def test_nb201_tables_have_the_published_optima(name, best):
    task = archferry.load_task(f"nb201/{name}")
    assert len(task.rewards) == 15_625
    assert task.rewards.max() == pytest.approx(best, abs=1e-3)


def test_a_cell_has_the_mean_of_its_published_runs():
    assert archferry.load_task("nb201/cifar100").evaluate((1, 1, 1, 0, 2, 0)) == (
        pytest.approx((62.06 + 62.14 + 60.84) / 3)
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Results of March\n\n" + CLEAN,
        "Results, March,\n" + CLEAN,
        CLEAN.replace("width,op,valid_acc", " Width , OP,Valid Acc"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + "64,none,\n",
        CLEAN + "Total,,222.875\n",
        CLEAN + "\nAverage,,55.7\nGrand total:,,222.875\n",
        CLEAN.translate({ord(digit): ord(digit) + 0xFEE0 for digit in "0123456789."}),
        CLEAN.replace("71.5", "71.5%").replace("16,conv", "16.0,conv"),
        ",width,op,valid_acc\n0,16,none,71.5\n1,16,conv,72.25\n2,32,none,70\n3,64,conv,9.125\n",
    ],
)
def test_tables_as_people_save_them(load, text):
    assert contents(load(text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no table"),
        ("width,valid_acc\n", "no rows"),
        (CLEAN.replace("72.25", "high"), "'high' \\(line 3"),
        (CLEAN.replace("72.25", "10²"), "not a number"),
        (CLEAN.replace("72.25", "72,25"), "line 3: 4 values"),
        ('width,score\n1,"1,234"\n2,"2,500"\n', "decimal comma or a thousands"),
        (CLEAN + ",,222.875\n", "line 6: this looks like a summary"),
        (CLEAN + "Max,,72.25\n", "line 6: this looks like a summary"),
        ("width,a,b\n1,2,3\n", "Which column"),
        ("width,test_acc\n1,2\n", "Which column"),
        (f"arch,TestAcc\n{CELL.format('none')},2\n", "Which column"),
        (f"arch,ValLoss\n{CELL.format('none')},2\n", "Is a lower"),
        (
            "w,time_steps,score\n" + "".join(f"{n // 2},{n % 2},1\n" for n in range(8)),
            "a decision or",
        ),
        ("width,Width,score\n1,2,3\n", "two columns"),
        ("task,width,score\na,1,2\nb,1,3\n", "results.csv:a"),
        (f"arch,reward\n{CELL.format('none')},1\n{CELL.format('conv')},2\n", "Line 3"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(load, text, message):
    with pytest.raises(archferry.InputError, match=message):
        load(text)


def test_a_loss_needs_its_direction(load):
    text = "width,val_loss\n1,0.5\n2,0.25\n"
    with pytest.raises(archferry.InputError, match="--minimize"):
        load(text, reward="val_loss")
    study = archferry.search(load(text, reward="val_loss", minimize=True), searcher="random")
    assert (study.best.choices, study.best.reward) == ({"width": 2}, 0.25)


def test_minimize_never_picks_an_accuracy(load):
    with pytest.raises(archferry.InputError, match=r"lowest 'val_acc'.* --reward"):
        load("width,val_acc,val_loss\n1,0.5,0.7\n2,0.75,0.3\n", minimize=True)
    assert load("width,score\n1,0.5\n2,0.75\n", minimize=True).minimize


@pytest.mark.parametrize(
    "text",
    [
        "pool,width,score\nattention,1,1\nmax,1,2\nmean,1,3\n",
        "pool,heads,score\nattention,2,1\nmax,,2\nmean,,3\n",
        "depth,width,score\n1,1,1\n2,1,2\n,1,3\n",
        "width,score\n1,1\n2,2\nmax,3\n",
    ],
)
def test_a_last_row_that_is_a_design_stays(load, text):
    assert sorted(load(text).rewards) == [1, 2, 3]


@pytest.mark.parametrize(
    ("gaps", "options"),
    [
        (["n/a", "n/a"], {0.1, None}),
        (["None", "None"], {0.1, None}),
        (["none", "n/a"], {"0.1", "0.10", "none", "n/a"}),
    ],
)
def test_a_word_for_no_number_leaves_the_numbers_numbers(load, gaps, options):
    task = load("rate,depth,score\n{},1,1\n{},2,2\n0.1,1,3\n0.10,2,4\n".format(*gaps))
    assert {task.space.choices(design)["rate"] for design in task.designs} == options


def test_what_a_name_says_about_direction():
    lower = ["ValLoss", "a_distance", "latency_ms", "step_ms", "params", "macs", "seconds"]
    higher = ["valid_acc", "neg_log_loss", "acc_per_params"]
    assert [lower_is_better(name) for name in lower + higher] == [True] * 7 + [False] * 3
    assert lower_is_better("bleu") is None


def test_measurements_never_become_decisions(load):
    task = load("loss,depth,test_acc,latency_ms,seed,valid_acc\nl1,1,5,2,0,4\nl2,1,5,3,0,6\n")
    assert [decision.name for decision in task.space.decisions] == ["depth", "loss"]


def test_a_measurement_with_units_or_gaps_is_still_one(load):
    rows = "4GB,1,1.5 ms,1\n4GB,2,2 ms,2\n8GB,1,OOM,3\n8GB,3,1 200 ms,4\n"
    task = load(f"memory,depth,latency,score\n{rows}")
    assert [decision.name for decision in task.space.decisions] == ["depth", "memory"]


def test_repeats_are_averaged_and_reported(load, caplog):
    with caplog.at_level(logging.INFO):
        assert contents(load(CLEAN + "32,none,80\n"))[32, "none"] == 75
    assert "averaged" in caplog.text


def test_a_task_is_picked_from_parquet_and_the_search_stays_inside_it(tmp_path):
    cells = [CELL.format(op) for op in ("none", "skip_connect", "avg_pool_3x3")]
    frame = pd.DataFrame({"task": [*"aaab"], "arch": cells + cells[:1], "reward": [1, 3, 2, 9]})
    frame.to_parquet(tmp_path / "t.parquet")
    study = archferry.search(f"{tmp_path}/t.parquet:a", budget=10)
    assert study.space.name == "nb201"
    assert sorted(study.trials["arch"]) == sorted(cells)
    assert study.best.reward == 3


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_csv_numbers_are_read_to_the_last_bit(tmp_path_factory, rewards):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    pd.DataFrame({"width": range(len(rewards)), "reward": rewards}).to_csv(path, index=False)
    assert np.array_equal(archferry.load_task(path).rewards, rewards)


def test_yaml_is_read_as_people_mean_it():
    text = "\ufeffa: off\r\nb: 1e-3\r\nc: none\r\nd: 010\r\n".encode()
    assert parse_yaml(text, "x") == {"a": "off", "b": 0.001, "c": "none", "d": 10}
    with pytest.raises(archferry.InputError, match="twice"):
        parse_yaml("a: 1\na: 2", "x")


@given(st.text("0189.e-+onftrul_x: ", max_size=6) | st.integers() | st.floats(-1e9, 1e9))
def test_a_saved_setting_reads_back_unchanged(value):
    assert parse_yaml(dump_yaml({"a": value}), "x") == {"a": value}


def test_a_limit_works_when_an_option_has_no_reward(tmp_path):
    (tmp_path / "t.csv").write_text("a,bleu,params\n1,5,10\n2,6,20\n3,7,30\n4,,40\n")
    study = archferry.search(tmp_path / "t.csv", searcher="random", reward="bleu", max_params=25)
    assert study.best.choices == {"a": 2}


def test_two_files_of_one_name_are_not_mixed_up(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twin.py").write_text("def score(choices): return 1")
    archferry.load_task(f"{tmp_path}/a/twin.py:score")
    with pytest.raises(archferry.InputError, match="another module has its name"):
        archferry.load_task(f"{tmp_path}/b/twin.py:score")
