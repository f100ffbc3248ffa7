"""`split` on a really miscompiled SegFormer-b0. `-s` shows its throughput."""

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks.split import ceiling, compare
from benchmarks.table import markdown
from tests.support.product import client_infer
from tests.support.real_engines import deploy, samples_of, warm
from validator.demo.clients import is_spoilt
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faulty_compiler"), pytest.mark.timeout(900)]
NAME = "segformer.fp32"


def test_a_split_makes_segformer_right_in_full_batches(exported, repository, start_triton):
    deploy(repository, source := exported(NAME))
    triton = start_triton("explicit", "--load-model=*", *LOCAL_TRITON_ARGUMENTS)
    assert 8 in warm(triton, NAME, samples_of(source, 4))
    batch = np.random.default_rng(0).standard_normal((8, 3, 512, 512), np.float32)
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        alone = np.concatenate([client_infer(client, NAME, row[None]) for row in batch])
        assert is_spoilt(client_infer(client, NAME, batch), alone)
        unsplit = ceiling(triton, NAME, "SegFormer-b0", batch)
        print(markdown([unsplit, *compare(triton, NAME, "SegFormer-b0", batch, requests=5)]))
        assert not is_spoilt(client_infer(client, NAME, batch), alone)
