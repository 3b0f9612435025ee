"""Translates the host code of a PyTorch extension to Python, so that its tensor operations run in PyTorch.

Each variable is a list of one item, a struct is a dict and an array is a list, so every lvalue is a container and a
key. What cannot be translated becomes a call of `refuse`, which raises only if it is reached.

    int n = x.size(0);                     n_1 = [wrap(x_0[0].tensor.size(0), 32, True)]
    k<<<n, 32>>>(x.data_ptr<float>());     k_2.launch(dim3_3(...), dim3_3(...), 0, [x_0[0].pointer(('float32', 4))])
"""
