// RUN: mlgraph opt %s -p mlg-place,mlg-implement | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">, mlg.has_lapack = #mlg_tensor.int<1>} {
  mlg_tensor.func {symbol = "small"} do (%a: f64[5, 1, 1]) {
    mlg_tensor.yield(%a)
  }
  mlg_tensor.func {symbol = "large"} do (%a: f64[20, 20], %b: f64[20, 3]) {
    mlg_tensor.yield(%b)
  }
  mlg_tensor.func {symbol = "outer"} do (%a: f64[20, 20], %b: f64[20, 3]) {
    %x = mlg_tensor.composite(%a, %b) {symbol = "solve_triangular", callee = "large", settings = {batched = true, lower = true, transposed = false, unit = false}} : f64[20, 3]
    mlg_tensor.yield(%x)
  }
  // CHECK: symbol = "main"{{.*}} do ([[S:%\w+]]: f64[5, 1, 1] on cpu, [[A:%\w+]]: f64[20, 20] on cpu, [[B:%\w+]]: f64
  mlg_tensor.func {symbol = "main"} do (%s: f64[5, 1, 1], %a: f64[20, 20], %b: f64[20, 3]) {
    // A small matrix is scalar code, with a point for each of the batch.
    // CHECK:      mlg_kernel.fused([[S]]) {{.*}}index<5>
    // CHECK-NEXT:   mlg_kernel.load
    // CHECK-NEXT:   {fn = "sqrt"}
    %l = mlg_tensor.composite(%s) {symbol = "cholesky", callee = "small", settings = {batched = true}} : f64[5, 1, 1]
    // A composite inside a decomposition is implemented once that is inlined, so it sees the transpose.
    // CHECK-NOT:  mlg_tensor.transpose
    // CHECK:      mlg_kernel.scheduled([[A]],
    // CHECK-NEXT:   mlg_kernel.library_call{{.*}} {library = "lapack", function = "trsm"
    %t = mlg_tensor.transpose(%a) {order = [1, 0]} : f64[20, 20]
    %x = mlg_tensor.composite(%t, %b) {symbol = "wrapper", callee = "outer"} : f64[20, 3]
    mlg_tensor.yield(%l, %x)
  }
}
