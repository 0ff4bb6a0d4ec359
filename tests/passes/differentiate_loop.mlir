// RUN: mlgraph opt %s -p mlg-differentiate | filecheck %s

builtin.module {
  // Only tanh's result is saved. Its square, which the product's gradient needs too, is computed again.
  // CHECK:     [[STACK:%\w+]] = mlg_tensor.empty : f32[10]
  // CHECK-NEXT: mlg_tensor.for(%n, %{{\w+}}, [[STACK]]) : f32[], f32[10] do
  // CHECK:       mlg_tensor.update
  // CHECK:     mlg_tensor.for(%n, %{{\w+}}) : f32[] do
  // CHECK:       mlg_tensor.slice
  // CHECK-NOT:   "tanh"
  mlg_tensor.func {symbol = "main"} do (%x: f32[]) {
    %n = mlg_tensor.constant {elements = i64 "10"} : i64[]
    %y = mlg_tensor.for(%n, %x) : f32[] do (%i: i64[], %h: f32[]) {
      %t = mlg_tensor.map(%h) {fn = "tanh"} : f32[]
      %square = mlg_tensor.map(%t, %t) {fn = "multiply"} : f32[]
      %cube = mlg_tensor.map(%square, %t) {fn = "multiply"} : f32[]
      mlg_tensor.yield(%cube)
    }
    %g = mlg_tensor.grad(%y, %x) : f32[]
    mlg_tensor.yield(%g)
  }
}
