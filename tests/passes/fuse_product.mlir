// RUN: mlgraph opt %s -p mlg-place,mlg-fuse | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The transpose is index arithmetic, and tanh follows the product in its kernel.
  // CHECK:      mlg_kernel.fused{{.*}} [[ROW:%\w+]]: index<20>, [[COLUMN:%\w+]]: index<40>)
  // CHECK-NEXT:   mlg_kernel.product : f32 do ([[K:%\w+]]: index<30>)
  // CHECK-NEXT:     mlg_kernel.load(%{{\w+}})[20 * [[K]] + [[ROW]]]
  // CHECK:        {fn = "tanh"}
  // CHECK-NEXT:   mlg_kernel.store(%{{\w+}}, %{{\w+}})[40 * [[ROW]] + [[COLUMN]]]
  // CHECK-NOT:  mlg_kernel.fused
  mlg_tensor.func {symbol = "main"} do (%a: f32[30, 20], %b: f32[30, 40]) {
    %t = mlg_tensor.transpose(%a) {order = [1, 0]} : f32[20, 30]
    %p = mlg_tensor.contract(%t, %b) : f32[20, 40]
    %y = mlg_tensor.map(%p) {fn = "tanh"} : f32[20, 40]
    mlg_tensor.yield(%y)
  }
}
