"""The columns of a face's state, for the torch, numba and Triton backends."""

# FairCal: the size of the nearest cluster, then that cluster's calibration map.
CLUSTER_STATE_WIDTH = 4
CLUSTER_SIZE_INDEX = 0
BETA_A_INDEX, BETA_B_INDEX, BETA_C_INDEX = 1, 2, 3  # log-odds = a ln x - b ln(1 - x) + c
MAP_ROW_INDEX = 1  # of a piecewise-linear map, in `ClusterTensors.constants`

# CohortCal: the offset that is subtracted from each of the face's cosines.
OFFSET_STATE_WIDTH = 1
OFFSET_INDEX = 0
