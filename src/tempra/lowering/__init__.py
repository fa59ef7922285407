"""From a graph to kernels: loop bodies, fusion, layouts and buffer lifetimes."""
