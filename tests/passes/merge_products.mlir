// RUN: mlgraph opt %s -p mlg-merge-products | filecheck %s

builtin.module {
  // The first and the third are one product. The second needs the first's result, so it stays apart.
  // CHECK:     mlg_tensor.concatenate
  // CHECK:     mlg_tensor.contract(%m, %{{\w+}}) : f32[64, 2]
  // CHECK:     mlg_tensor.contract(%m, %{{\w+}}) : f32[64, 1]
  // CHECK-NOT: mlg_tensor.contract
  mlg_tensor.func {symbol = "main"} do (%m: f32[64, 64], %u: f32[64, 1], %v: f32[64, 1]) {
    %a = mlg_tensor.contract(%m, %u) : f32[64, 1]
    %b = mlg_tensor.contract(%m, %a) : f32[64, 1]
    %c = mlg_tensor.contract(%m, %v) : f32[64, 1]
    mlg_tensor.yield(%b, %c)
  }
}
