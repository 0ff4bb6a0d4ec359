// RUN: mlgraph opt %s -p mlg-place,mlg-decompose | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // Many updates of few elements add up in f64. Spread more thinly, they stay as they are.
  // CHECK:      [[WIDE:%\w+]] = mlg_tensor.scatter({{.*}} : f64[4] on cpu
  // CHECK-NEXT: mlg_tensor.cast([[WIDE]]) : f32[4] on cpu
  // CHECK-NEXT: mlg_tensor.scatter({{.*}} : f32[400] on cpu
  mlg_tensor.func {symbol = "main"} do (%few: f32[4], %many: f32[400], %at: i64[5000], %updates: f32[5000]) {
    %a = mlg_tensor.scatter(%few, %at, %updates) {axis = 0, kind = "sum"} : f32[4]
    %b = mlg_tensor.scatter(%many, %at, %updates) {axis = 0, kind = "sum"} : f32[400]
    mlg_tensor.yield(%a, %b)
  }
}
