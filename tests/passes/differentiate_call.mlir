// RUN: mlgraph opt %s -p mlg-differentiate | filecheck %s

builtin.module {
  // Two calls share one forward half and one backward half, which adds into its first argument.
  // CHECK:      symbol = "squash.forward"
  // CHECK:      symbol = "squash.gradient"} do ([[SUM:%\w+]]: f32[], [[G:%\w+]]: f32[], [[Y:%\w+]]: f32[])
  // CHECK-NOT:    "tanh"
  // CHECK:        [[TERM:%\w+]] = mlg_tensor.map([[G]], %{{\w+}}) {fn = "chain"}
  // CHECK-NEXT:   mlg_tensor.map([[SUM]], [[TERM]]) {fn = "add"}
  mlg_tensor.func {symbol = "squash"} do (%x: f32[]) {
    %y = mlg_tensor.map(%x) {fn = "tanh"} : f32[]
    mlg_tensor.yield(%y)
  }
  // CHECK:         symbol = "main"
  // CHECK-COUNT-2:   callee = "squash.forward"
  // CHECK:           callee = "squash.gradient"
  // CHECK:           callee = "squash.gradient"
  // CHECK-NOT:       mlg_tensor.grad
  mlg_tensor.func {symbol = "main"} do (%x: f32[]) {
    %a = mlg_tensor.call(%x) {callee = "squash"} : f32[]
    %b = mlg_tensor.call(%a) {callee = "squash"} : f32[]
    %g = mlg_tensor.grad(%b, %x) : f32[]
    mlg_tensor.yield(%g)
  }
}
