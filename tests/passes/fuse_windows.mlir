// RUN: mlgraph opt %s -p mlg-place,mlg-fuse | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // One kernel without a loop. Neither the padding nor the work before it is stored.
  // CHECK:     mlg_kernel.fused
  // CHECK-NOT: mlg_kernel.reduction
  // CHECK:       mlg_kernel.guard
  // CHECK:         {fn = "abs"}
  // CHECK:       {fn = "maximum"}
  // CHECK:       {fn = "maximum"}
  // CHECK-NOT: mlg_kernel.fused
  mlg_tensor.func {symbol = "main"} do (%x: f32[100]) {
    %size = mlg_tensor.map(%x) {fn = "abs"} : f32[100]
    %padded = mlg_tensor.pad(%size) {starts = [1], steps = [1], fill = f32 "0.0"} : f32[102]
    %windows = mlg_tensor.window(%padded) {axis = 0, step = 2, dilation = 1} : f32[50, 3]
    %y = mlg_tensor.reduce(%windows) {kind = "max", axes = [1]} : f32[50]
    mlg_tensor.yield(%y)
  }
}
