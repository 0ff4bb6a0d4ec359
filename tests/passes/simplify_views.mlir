// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module {
  // The transposes cancel, and exp is taken of 3 elements and not of 300.
  // CHECK:      do (%x: f32[1, 3])
  // CHECK-NEXT:   [[EXP:%\w+]] = mlg_tensor.map(%x) {fn = "exp"} : f32[1, 3]
  // CHECK-NEXT:   [[ALL:%\w+]] = mlg_tensor.broadcast([[EXP]]) : f32[100, 3]
  // CHECK-NEXT:   mlg_tensor.yield([[ALL]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[1, 3]) {
    %a = mlg_tensor.broadcast(%x) : f32[100, 3]
    %b = mlg_tensor.transpose(%a) {order = [1, 0]} : f32[3, 100]
    %c = mlg_tensor.transpose(%b) {order = [1, 0]} : f32[100, 3]
    %d = mlg_tensor.map(%c) {fn = "exp"} : f32[100, 3]
    mlg_tensor.yield(%d)
  }
}
