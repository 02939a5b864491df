"""A link of a network in training: the rest of one batch norm, a convolution, and the statistics of the next norm.

    y = activation(normalize(x, statistics) * scale + shift + residual)     the head
    z = conv(y, w) + bias, and its statistics                               the tail

Either half may be missing. Cut here, every pass of batch norm that sums lies beside a convolution, in both directions,
and Hopper's kernel takes the sums as it stores. A link is also one call on the host, where its parts would be six.
It is no primitive of its own: it strings together the kernels that theirs would pick.
"""
