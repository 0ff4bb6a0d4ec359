// RUN: mlgraph opt %s -p mlg-vectorize | filecheck %s

builtin.module {
  // What the rows share is computed once, and is one side of one product. The branch becomes a selection.
  // CHECK-NOT: mlg_tensor.vmap
  // CHECK:     [[SHARED:%\w+]] = mlg_tensor.map(%{{\w+}}) {fn = "exp"} : f32[3, 2]
  // CHECK:     mlg_tensor.contract(%{{\w+}}, [[SHARED]]) : f32[5, 2]
  // CHECK-NOT: mlg_tensor.if
  // CHECK:     {fn = "sin"} : f32[5, 1, 2]
  // CHECK:     {fn = "where"} : f32[5, 1, 2]
  mlg_tensor.func {symbol = "layer"} do (%x: f32[1, 3], %w: f32[3, 2], %c: bool[]) {
    %e = mlg_tensor.map(%w) {fn = "exp"} : f32[3, 2]
    %h = mlg_tensor.contract(%x, %e) : f32[1, 2]
    %y = mlg_tensor.if(%c) : f32[1, 2] do () {
      %s = mlg_tensor.map(%h) {fn = "sin"} : f32[1, 2]
      mlg_tensor.yield(%s)
    } do () {
      mlg_tensor.yield(%h)
    }
    mlg_tensor.yield(%y)
  }
  mlg_tensor.func {symbol = "main"} do (%xs: f32[5, 1, 3], %w: f32[3, 2], %cs: bool[5]) {
    %ys = mlg_tensor.vmap(%xs, %w, %cs) {callee = "layer", rows = 5} : f32[5, 1, 2]
    mlg_tensor.yield(%ys)
  }
}
