// RUN: mlgraph opt %s -p mlg-simplify,mlg-place,mlg-decompose,mlg-fuse | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The pad becomes the layer's own, the negation runs once for each place, and tanh follows in the kernel.
  // CHECK:      mlg_kernel.fused{{.*}} [[IMAGE:%\w+]]: index<2>, {{%\w+}}: index<1>, [[OUTPUT:%\w+]]: index<5>, [[POSITION:%\w+]]: index<500>)
  // CHECK-NEXT:   mlg_kernel.convolve {sizes = [1000], positions = [500], taps = [3], strides = [2], dilations = [1], padding = [2]} : f32 do ([[CHANNEL:%\w+]]: index<4>, [[PLACE:%\w+]]: index<1000>)
  // CHECK-NEXT:     mlg_kernel.load(%{{\w+}})[4000 * [[IMAGE]] + 1000 * [[CHANNEL]] + [[PLACE]]]
  // CHECK-NEXT:     {fn = "negative"}
  // CHECK:        {fn = "tanh"}
  // CHECK-NEXT:   mlg_kernel.store(%{{\w+}}, %{{\w+}})[2500 * [[IMAGE]] + 500 * [[OUTPUT]] + [[POSITION]]]
  // CHECK-NOT:  mlg_kernel.fused
  mlg_tensor.func {symbol = "main"} do (%x: f32[2, 4, 1000], %w: f32[5, 4, 3]) {
    %n = mlg_tensor.map(%x) {fn = "negative"} : f32[2, 4, 1000]
    %p = mlg_tensor.pad(%n) {starts = [0, 0, 2], steps = [1, 1, 1], fill = f32 "0"} : f32[2, 4, 1002]
    %c = mlg_tensor.convolution(%p, %w) {groups = 1, strides = [2], dilations = [1], padding = [0]} : f32[2, 5, 500]
    %y = mlg_tensor.map(%c) {fn = "tanh"} : f32[2, 5, 500]
    mlg_tensor.yield(%y)
  }
}
