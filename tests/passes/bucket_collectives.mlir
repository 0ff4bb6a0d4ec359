// RUN: mlgraph opt %s -p mlg-place,mlg-bucket-collectives | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The large tensor leaves alone, and before the product. The two small ones share a bucket, the last first,
  // and what read the first of them follows it.
  // CHECK:      [[LARGE:%\w+]] = mlg_tensor.reduce
  // CHECK-NEXT: mlg_tensor.collective([[LARGE]]) {kind = "all_sum", ranks = 2{{.*}}tensors = 1}
  // CHECK:      mlg_tensor.contract
  // CHECK:      [[BOTH:%\w+]] = mlg_tensor.concatenate({{%\w+}}, %0) {axis = 0} : f32[7]
  // CHECK-NEXT: [[SUMS:%\w+]] = mlg_tensor.collective([[BOTH]]) {{.*}}tensors = 2}
  // CHECK:      [[FIRST:%\w+]] = mlg_tensor.slice([[SUMS]]) {starts = [4]
  // CHECK:      mlg_tensor.map([[FIRST]]) {fn = "exp"}
  // In a branch, collectives stay apart.
  // CHECK:      mlg_tensor.if
  // CHECK-NEXT:   mlg_tensor.collective(%0) {{.*}}tensors = 1}
  // CHECK-NEXT:   mlg_tensor.collective(%0) {{.*}}tensors = 1}
  mlg_tensor.func {symbol = "main"} do (%x: f32[3], %m: f32[2, 2], %rows: f32[2, 300000], %c: bool[]) {
    %large = mlg_tensor.reduce(%rows) {kind = "sum", axes = [0]} : f32[300000]
    %a = mlg_tensor.collective(%x) {kind = "all_sum", ranks = 2} : f32[3]
    %e = mlg_tensor.map(%a) {fn = "exp"} : f32[3]
    %square = mlg_tensor.contract(%m, %m) : f32[2, 2]
    %b, %l = mlg_tensor.collective(%square, %large) {kind = "all_sum", ranks = 2} : f32[2, 2], f32[300000]
    mlg_tensor.if(%c) do () {
      %p = mlg_tensor.collective(%x) {kind = "all_sum", ranks = 2} : f32[3]
      %q = mlg_tensor.collective(%x) {kind = "all_sum", ranks = 2} : f32[3]
      mlg_tensor.yield
    } do () {
      mlg_tensor.yield
    }
    mlg_tensor.yield(%e, %b, %l)
  }
}
