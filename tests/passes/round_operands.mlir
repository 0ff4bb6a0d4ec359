// RUN: mlgraph opt %s -p 'mlg-advance{target=gpu to=placed},mlg-round-operands' | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">, mlg.precision = #mlg_tensor.text<"bf16">} {
  // A matrix and its transpose share one cast. An exact product keeps its operands.
  // CHECK:      do ([[W:%\w+]]: f32[64, 64] on gpu)
  // CHECK-NEXT: [[HALF:%\w+]] = mlg_tensor.cast([[W]]) : bf16[64, 64]
  // CHECK-NEXT: [[LEFT:%\w+]] = mlg_tensor.cast([[HALF]]) : f32[64, 64]
  // CHECK-NEXT: [[TURNED:%\w+]] = mlg_tensor.transpose([[HALF]]) {order = [1, 0]} : bf16[64, 64]
  // CHECK-NEXT: [[RIGHT:%\w+]] = mlg_tensor.cast([[TURNED]]) : f32[64, 64]
  // CHECK-NEXT: mlg_tensor.contract([[LEFT]], [[RIGHT]]) : f32[64, 64]
  // CHECK-NEXT: mlg_tensor.contract([[W]], [[W]]) attributes {mlg.exact}
  mlg_tensor.func {symbol = "main"} do (%w: f32[64, 64]) {
    %turned = mlg_tensor.transpose(%w) {order = [1, 0]} : f32[64, 64]
    %rounded = mlg_tensor.contract(%w, %turned) : f32[64, 64]
    %exact = mlg_tensor.contract(%w, %w) attributes {mlg.exact} : f32[64, 64]
    mlg_tensor.yield(%rounded, %exact)
  }
}
