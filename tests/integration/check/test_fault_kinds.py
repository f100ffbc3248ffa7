"""Every known kind of fault, and every harmless look-alike, simulated behind the real Triton."""

from dataclasses import dataclass, field

import pytest

from tests.support import graphs
from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE
from validator import check_triton
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph

CACHED = "dynamic_batching {} response_cache { enable: true }"


@dataclass
class Case:
    standin: StandIn
    verdict: str
    safe: int | None
    config: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)


def capped_at(safe, graph=TOY, config=None, settings=None, **fault):
    return Case(StandIn(graph, (Fault(**fault),), noise=1e-3), "batch_divergent", safe, config or {}, settings or {})


def wrong(graph=TOY, **fault):
    return Case(StandIn(graph, (Fault(from_size=1, **fault),)), "wrong", None)


def harmless(standin, settings=None, **config):
    return Case(standin, "healthy", 8, config, settings or {})


def every_type():
    types = ["float16", "double", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]
    inputs = ", ".join(f"{kind}[n, 32] in_{kind}" for kind in types)
    outputs = ", ".join(f"float[n, 32] out_{kind}" for kind in types)
    casts = "\n".join(f"out_{kind} = Cast<to=1>(in_{kind})" for kind in types)
    return compile_graph(f"g ({inputs}) => ({outputs}) {{ {casts} }}")


CASES = {
    "later_rows": capped_at(1, effect="zeros", rows="later"),
    "all_rows": capped_at(1),
    "leak": capped_at(1, effect="leak"),
    "above_a_size": capped_at(39, config={"limit": 64}, from_size=40),
    "one_size": capped_at(12, config={"limit": 32}, settings={"all_sizes": True}, from_size=13, to_size=13),
    "last_row": capped_at(1, rows="last"),
    "small_patch": capped_at(1, graphs.WIDE, effect="zeros", patch=16),
    "minor_tiny_output": capped_at(1, graphs.MAJOR_AND_MINOR, output="minor"),
    "one_length_in_a_batch": capped_at(1, graphs.SEQUENCE, lengths=(512,)),
    "history_of_sizes": capped_at(1, effect="zeros", rows="past_previous_size"),
    "lost_detections": Case(StandIn(graphs.detector(later_keep_one_in=2)), "batch_divergent", 1),
    "detections": capped_at(1, graphs.detector(), effect="zeros", output="det_boxes"),
    "small_beside_an_offset": Case(
        StandIn(graphs.SCORE_NEAR_MINUS_EIGHT, (Fault("scale", 0.006, rows="later"),), noise=1e-4), "batch_divergent", 1
    ),
    "one_instance_of_two": capped_at(1, config={"instances": 2}, instance=1),
    "at_random": capped_at(1, share=0.5),
    "behind_a_cache": capped_at(3, config={"extra": CACHED}, from_size=4),
    "no_batch_limit": capped_at(None, config={"limit": 0}),
    "any_size": wrong(effect="scale", amount=0.25),
    "three_percent": Case(StandIn(TOY, (Fault(amount=0.03, from_size=1),), noise=1e-3), "suspect", 8),
    "overflow": wrong(effect="nan", first_value_above=0.3),
    "wrong_shape_at_one_length": wrong(graphs.SEQUENCE, effect="truncate", lengths=(128,)),
    "earlier_reply": wrong(effect="stale"),
    "static_batch": Case(StandIn(TOY, (Fault(rows="last"),), profiles=((8, 8),)), "wrong", None),
    "wrong_only_alone": Case(StandIn(TOY, (Fault(amount=0.1, from_size=1, to_size=1),)), "wrong", None),
    "doubtful_only_alone": Case(StandIn(TOY, (Fault(amount=0.045, from_size=1, to_size=1),)), "suspect", 8),
    "another_kernel": harmless(StandIn(TOY, noise=0.02, batch_noise=0.025)),
    "ties": harmless(StandIn(graphs.class_map(0.01)), truth=graphs.class_map()),
    "top_k": harmless(StandIn(graphs.top_k(0.01)), truth=graphs.top_k()),
    "top_ten_per_frame": harmless(StandIn(graphs.top_ten_per_frame(0.004)), truth=graphs.top_ten_per_frame()),
    "non_linear_output": harmless(StandIn(graphs.feature_map(vectorised=True)), truth=graphs.feature_map()),
    "detection_order_and_padding": harmless(StandIn(graphs.detector(0.005)), truth=graphs.detector()),
    "int8": harmless(StandIn(TOY, noise=0.22), {"defaults": {"precision": "int8"}}),
    "infinite_mask": harmless(StandIn(graphs.MASKED, noise=1e-3)),
    "tokens_within_a_profile": harmless(StandIn(graphs.TEXT, length_range=(24, 96))),
    "every_type": harmless(StandIn(every_type())),
    "profile_from_two": harmless(StandIn(TOY, profiles=((2, 8),))),
    "no_detections": Case(StandIn(graphs.detector(threshold=2)), "inconclusive", 8),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for name, case in CASES.items():
        write_served(folder / "models", name, case.standin, **case.config)
    config = folder / "models/non_linear_output/config.pbtxt"
    config.write_text(config.read_text().replace('"features"', '"features" is_non_linear_format_io: true'))
    arguments = ["--cache-config=local,size=10000000", "--backend-config=python,shm-default-byte-size=4000000"]
    with LocalTriton(folder / "models", folder, "none", [*arguments, NO_AUTO_COMPLETE]) as started:
        yield started


@pytest.mark.parametrize("name", CASES)
def test_kind(triton, name):
    case = CASES[name]
    result = check_triton(triton.address, repository=triton.repository, model=name, seed=3, **case.settings)[name]
    assert (result.verdict, result.safe_batch_size) == (case.verdict, case.safe), result.reason
    assert result.reference.provider.endswith("ExecutionProvider")


def test_lost_detections_need_no_reference(triton):
    result = check_triton(triton.address, model="lost_detections", seed=3)["lost_detections"]
    assert (result.verdict, result.safe_batch_size, result.reference) == ("batch_divergent", 1, None), result.reason


def test_the_same_seed_still_reaches_the_engine_behind_a_cache(triton):
    for _ in range(2):
        result = check_triton(triton.address, model="behind_a_cache", seed=3)["behind_a_cache"]
        assert result.safe_batch_size == 3
        assert {1, 2, 3, 4} <= set(result.sizes_confirmed)
