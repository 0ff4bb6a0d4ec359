// RUN: mlgraph opt %s -p mlg-anchor-variables,mlg-simplify | filecheck %s

builtin.module {
  // %a and %b become one op, but the gradient is still by %a alone.
  // CHECK:      [[EXP:%\w+]] = mlg_tensor.map(%x) {fn = "exp"}
  // CHECK-NEXT: [[A:%\w+]] = mlg_tensor.identity([[EXP]]) {role = "anchor"}
  // CHECK-NEXT: %y = mlg_tensor.map([[A]], [[EXP]])
  // CHECK-NEXT: mlg_tensor.grad(%y, [[A]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[]) {
    %a = mlg_tensor.map(%x) {fn = "exp"} : f32[]
    %b = mlg_tensor.map(%x) {fn = "exp"} : f32[]
    %y = mlg_tensor.map(%a, %b) {fn = "multiply"} : f32[]
    %g = mlg_tensor.grad(%y, %a) : f32[]
    mlg_tensor.yield(%g)
  }
}
