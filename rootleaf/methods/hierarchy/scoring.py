"""Scoring a root and leaves: end to end, and each level by itself."""

import dataclasses

import numpy as np

from rootleaf import console
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.inference.search import Search
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.training.evaluation import Answers, Evaluation, summarise


def _score_slab(
    hierarchy: RootAndLeaves, pixels: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, ...]:
    taxonomy = hierarchy.taxonomy
    groups, places = taxonomy.group_of[labels], taxonomy.place_in_group[labels]
    group_scores, leaves = hierarchy.group_scores(pixels), hierarchy.leaves_for(pixels)
    losses = -group_scores[np.arange(len(labels)), groups]
    leaf_ranks = np.zeros(len(labels), np.int32)

    def noting_true_leaves(group: int, rows: np.ndarray) -> np.ndarray:
        scores = leaves(group, rows)
        own = np.flatnonzero(groups[rows] == group)
        true = scores[own, places[rows[own]]]
        losses[rows[own]] -= true
        order = np.argsort(-scores[own], kind="stable")
        leaf_ranks[rows[own]] = np.argmax(order == places[rows[own], None], axis=1)
        return scores

    search = Search(group_scores, taxonomy.members, noting_true_leaves, 5)
    search.route()
    routed = search.labels == labels[:, None]
    search.complete(also=groups)
    return search.labels, search.scores, group_scores.argmax(1), losses, routed, leaf_ranks


def score_hierarchy(hierarchy: RootAndLeaves, dataset: Dataset, split: str) -> Evaluation:
    rows, results = dataset.splits[split], []
    # By true group, so that a slab needs few leaves: under a limit, each is loaded afresh.
    order = np.argsort(hierarchy.taxonomy.group_of[dataset.labels[rows]], kind="stable")
    with console.progress(f"Scoring {split}", len(rows), "images") as advance:
        for slab in np.array_split(rows[order], -(-len(rows) // hierarchy.slab_images)):
            results.append(_score_slab(hierarchy, dataset.read(slab), dataset.labels[slab]))
            advance(len(slab))
    *answers, routed, leaf_ranks = (
        np.concatenate(column)[np.argsort(order)] for column in zip(*results, strict=True)
    )
    large_leaves = max(map(len, hierarchy.taxonomy.members)) > 5
    return dataclasses.replace(
        summarise(dataset, split, Answers(*answers)),
        routed_top1=float(routed[:, 0].mean()),
        routed_top5=float(routed.any(1).mean()) if large_leaves else None,
        leaf_top1=float(np.mean(leaf_ranks == 0)),
        leaf_top5=float(np.mean(leaf_ranks < 5)) if large_leaves else None,
    )
