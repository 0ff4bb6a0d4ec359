// RUN: mlgraph opt %s -p mlg-lower-complex | filecheck %s

// CHECK: mlg.complex = #mlg_tensor.texts<["argument z", "result 0"]>
builtin.module {
  // A real factor takes two products. Movement works on the pairs, with one more axis.
  // CHECK:      symbol = "main"
  // CHECK-SAME:   f32[2, 3, 2]
  // CHECK:        mlg_tensor.transpose({{.*}}) {order = [1, 0, 2]} : f32[3, 2, 2]
  // CHECK:        [[RE:%\w+]] = mlg_tensor.map({{.*}}) {fn = "multiply"} : f32[3, 2]
  // CHECK-NEXT:   [[IM:%\w+]] = mlg_tensor.map({{.*}}) {fn = "multiply"} : f32[3, 2]
  // CHECK-NEXT:   mlg_tensor.reshape([[RE]]) : f32[3, 2, 1]
  // CHECK-NEXT:   mlg_tensor.reshape([[IM]]) : f32[3, 2, 1]
  // CHECK-NEXT:   [[PAIRS:%\w+]] = mlg_tensor.concatenate({{.*}}) {axis = 2} : f32[3, 2, 2]
  // CHECK-NEXT:   mlg_tensor.yield([[PAIRS]], [[IM]])
  mlg_tensor.func {symbol = "main", parameters = ["z", "x"]} do (%z: c64[2, 3], %x: f32[3, 2]) {
    %turned = mlg_tensor.transpose(%z) {order = [1, 0]} : c64[3, 2]
    %factor = mlg_tensor.cast(%x) : c64[3, 2]
    %product = mlg_tensor.map(%turned, %factor) {fn = "multiply"} : c64[3, 2]
    %im = mlg_tensor.part(%product) {which = "imag"} : f32[3, 2]
    mlg_tensor.yield(%product, %im)
  }
}
