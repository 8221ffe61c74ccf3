import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from fsdet_ext.models.layers.prototypes import Prototypes


def test_cosine_and_euclidean_match_worked_values():
    prototypes = Prototypes()
    prototypes.fit(torch.tensor([[2.0, 0], [4, 0], [0, 4]]), torch.tensor([0, 0, 2]), 3)
    query = torch.tensor([[3.0, 4]])
    assert prototypes.compute_similarity(query, "cosine")[0].tolist() == pytest.approx([0.6, 0, 0.8])
    # Squared distances 16 and 9; the prototypes' squared norms are 9 and 16.
    euclidean = prototypes.compute_similarity(query, "euclidean")[0, [0, 2]].tolist()
    assert euclidean == pytest.approx([math.exp(-16 / 25), math.exp(-9 / 25)])


def test_covariance_equals_scipys_mahalanobis():
    torch.manual_seed(0)
    features = torch.randn(30, 5) @ torch.randn(5, 5) + 2
    labels = torch.arange(30) % 3
    queries = torch.randn(4, 5)
    prototypes = Prototypes()
    prototypes.fit(features, labels, 3)
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    covariance = np.cov((features.numpy() - means[labels]).T, bias=True)
    inverse = np.linalg.inv(covariance + np.trace(covariance) / 5 * np.eye(5))
    squared_norm = np.mean(cdist(means, np.zeros((1, 5)), "mahalanobis", VI=inverse) ** 2)
    expected = np.exp(-(cdist(queries, means, "mahalanobis", VI=inverse) ** 2) / (2 * squared_norm))
    np.testing.assert_allclose(prototypes.compute_similarity(queries, "covariance"), expected, rtol=1e-3)


def test_with_one_shot_covariance_is_euclidean():
    prototypes = Prototypes()
    queries = torch.rand(3, 6)
    prototypes.fit(torch.rand(2, 6), torch.arange(2), 2)
    torch.testing.assert_close(*(prototypes.compute_similarity(queries, name) for name in ("covariance", "euclidean")))
