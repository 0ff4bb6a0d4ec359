// RUN: mlgraph opt %s -p mlg-remove-dead-code | filecheck %s

builtin.module {
  // The unused result goes, with its parameter. The assertion stays.
  // CHECK:      symbol = "pair"} do (%a: f32[4], %ok: bool[])
  // CHECK-NEXT:   mlg_tensor.assert(%ok)
  // CHECK-NEXT:   mlg_tensor.yield(%a)
  mlg_tensor.func {symbol = "pair"} do (%a: f32[4], %b: f32[4], %ok: bool[]) {
    mlg_tensor.assert(%ok) {message = "no"}
    %e = mlg_tensor.map(%b) {fn = "exp"} : f32[4]
    mlg_tensor.yield(%a, %e)
  }
  // CHECK-NOT: "log"
  // CHECK:     mlg_tensor.call(%x, %ok) {callee = "pair"} : f32[4]
  mlg_tensor.func {symbol = "main"} do (%x: f32[4], %ok: bool[]) {
    %l = mlg_tensor.map(%x) {fn = "log"} : f32[4]
    %first, %second = mlg_tensor.call(%x, %l, %ok) {callee = "pair"} : f32[4], f32[4]
    mlg_tensor.yield(%first)
  }
}
