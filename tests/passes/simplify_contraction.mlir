// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module {
  // The factors are regrouped: the two matrices meet first, and the tiled vector is never built.
  // CHECK-NOT: broadcast
  // CHECK:     [[BOTH:%\w+]] = mlg_tensor.map(%a, %b) {fn = "multiply"} : f32[20, 30]
  // CHECK:     mlg_tensor.contract([[BOTH]], %{{\w+}}) : f32[20, 1]
  // CHECK-NOT: reduce
  mlg_tensor.func {symbol = "main"} do (%a: f32[20, 30], %b: f32[20, 30], %v: f32[1, 30]) {
    %tiled = mlg_tensor.broadcast(%v) : f32[20, 30]
    %weights = mlg_tensor.map(%b, %tiled) {fn = "multiply"} : f32[20, 30]
    %terms = mlg_tensor.map(%a, %weights) {fn = "multiply"} : f32[20, 30]
    %sum = mlg_tensor.reduce(%terms) {kind = "sum", axes = [1]} : f32[20]
    mlg_tensor.yield(%sum)
  }
}
