"""The back end for Vulkan and Metal: WGSL shaders, run through wgpu."""
