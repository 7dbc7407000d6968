import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from warpedit.heads import LogisticHead, WhitenedHead, logistic
from warpedit.heads.named import NamesAsExamples

from tests.heads.test_heads import MEANS, WIDTH, of, sample


def two_ways_of_saying_it(count):
    """Each of six classes is two clusters, and the second is the rarer."""
    usual, rare = sample(range(6), 3 * count, views=1), sample(range(6, 12), count, views=1)
    return torch.cat([usual[0], rare[0]]), torch.cat([usual[1], rare[1] - 6])


def test_its_rows_minimise_the_stated_loss():
    (features, labels), (extra, more) = two_ways_of_saying_it(2), sample([0], 9, views=1)
    head = LogisticHead.fit(features := torch.cat([features, extra]), labels := torch.cat([labels, more]))
    root = torch.linalg.cholesky(head._geometry.precision(torch.eye(WIDTH).double()))
    white = (features[:, 0].double() - head._geometry.centre) @ root
    points, start = white / white.norm(dim=1).mean(), WhitenedHead._rows.fget(head) @ root.inverse().T
    change = torch.zeros_like(start, requires_grad=True)
    solver = torch.optim.LBFGS([change], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        solver.zero_grad()
        errors = F.cross_entropy(points @ (10 * start + change).T, labels, 1 / labels.bincount().double())
        (total := len(labels) * errors + 0.1 * change.square().sum() / 2).backward()
        return total

    solver.step(loss)
    expected = white @ change.detach().T / 10
    assert (head.logits(features[:, 0]) / head.scale - white @ start.T - expected).norm() < 0.03 * expected.norm()


def test_it_beats_the_whitened_head_where_a_class_is_two_clusters():
    train, (test, truth) = two_ways_of_saying_it(4), two_ways_of_saying_it(50)
    white, corrected = (
        (of(kind, *train).logits(test[:, 0]).argmax(1) != truth).sum() for kind in (WhitenedHead, LogisticHead)
    )
    assert corrected < 0.85 * white


def test_left_out_logits_are_near_those_of_a_head_without_that_example():
    features, labels = sample(range(6), 6, views=1, noise=1.2)
    head, empty = LogisticHead.fit(features, labels), LogisticHead._empty(WIDTH)
    others = ~torch.eye(len(labels), dtype=torch.bool)
    each = [empty.updated(features[rest], labels[rest]).logits(features[~rest, 0]) for rest in others]
    expected = head.scale * torch.cat(each)
    assert (head.left_out(features, labels) - expected).norm() < 0.4 * (head.logits(features[:, 0]) - expected).norm()


def test_a_large_class_is_thinned_alike_in_any_order():
    features, labels = sample(range(2), 200, views=1, noise=2.0)
    order, stepwise = torch.randperm(400), LogisticHead._empty(WIDTH)
    at_once = stepwise.updated(features, labels)
    for part in order.split(150):
        stepwise = stepwise.updated(features[part], labels[part])
    assert at_once.owners.bincount().tolist() == [128, 128]
    assert_close(stepwise.logits(MEANS), at_once.logits(MEANS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("most", "corrected"), [(48 * 6, True), (48 * 6 - 1, False)])
def test_past_its_limit_it_is_the_whitened_head(monkeypatch, most, corrected):
    monkeypatch.setattr(logistic, "_MOST_LOGITS", most)
    features, labels = two_ways_of_saying_it(2)
    head = LogisticHead.fit(features, labels)
    plain = WhitenedHead(**{key: value for key, value in head.state().items() if key not in ("points", "owners")})
    assert torch.equal(head.logits(MEANS), plain.logits(MEANS)) != corrected
    assert torch.equal(head.left_out(features, labels), plain.left_out(features, labels)) != corrected


def test_a_name_is_one_more_example_only_where_the_examples_bear_it_out():
    head = LogisticHead.fit(*sample(range(6), 4, views=1))
    names, probes = MEANS[[0, 1, 2, 3, 5, 4]], sample(range(6), 3, views=1)[0][:, 0]  # the last two are swapped
    expected = head.updated(names[:4, None], torch.arange(4))
    assert_close(NamesAsExamples(head, names).logits(probes), expected.logits(probes))
    assert not torch.allclose(expected.logits(probes), head.logits(probes), atol=1e-2)
    assert_close(NamesAsExamples(head, 2 * MEANS[:6].mean(0) - MEANS[:6]).logits(probes), head.logits(probes))
