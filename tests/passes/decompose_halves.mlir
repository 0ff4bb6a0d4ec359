// RUN: mlgraph opt %s -p mlg-place,mlg-decompose | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  mlg_tensor.func {symbol = "main"} do (%x: bf16[8, 8], %table: bf16[1000, 8], %at: i64[8]) {
    // A product sums in f32, and rounds once.
    // CHECK:      [[WIDE:%\w+]] = mlg_tensor.cast([[X:%\w+]]) : f32[8, 8]
    // CHECK-NEXT: [[SUMS:%\w+]] = mlg_tensor.contract([[WIDE]], [[WIDE]]) : f32[8, 8]
    // CHECK-NEXT: [[PRODUCT:%\w+]] = mlg_tensor.cast([[SUMS]]) : bf16[8, 8]
    %product = mlg_tensor.contract(%x, %x) : bf16[8, 8]

    // A view is taken of the halves, so that a copy of it would be of halves too.
    // CHECK-NEXT: [[VIEW:%\w+]] = mlg_tensor.transpose([[X]]) {{.*}} : bf16[8, 8]
    // CHECK-NEXT: mlg_tensor.cast([[VIEW]]) : f32[8, 8]
    %wide = mlg_tensor.cast(%x) : f32[8, 8]
    %view = mlg_tensor.transpose(%wide) {order = [1, 0]} : f32[8, 8]

    // Only the rows that a few updates meet are widened.
    // CHECK-NOT: f32[1000, 8]
    // CHECK:     mlg_tensor.scatter({{.*}}kind = "sum"} : f32[8, 8]
    // CHECK:     mlg_tensor.scatter({{.*}}kind = "set"} : bf16[1000, 8]
    %added = mlg_tensor.scatter(%table, %at, %x) {axis = 0, kind = "sum"} : bf16[1000, 8]
    mlg_tensor.yield(%product, %view, %added)
  }
}
